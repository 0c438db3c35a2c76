model: ViT-B-32/openai
attack: [pgd20, bert-attack, textbugger, co-attack, sga]
dataset: data/flickr8k
eps: 2/255
words: 1
n: 50

suite: demo-vqa
defense: [none, tecoa, pmg, fare, maxexp, geodefend]
attack: [pgd20, bert-attack, gbda, co-attack, sga]
n: 100

model: ViT-B-32/openai
defense: [none, "tecoa:precision=bf16"]
attack: [pgd20, cw]
dataset:
  - data/cifar10/test
  - data/caltech101/test
  - data/eurosat/test
  - data/tiny-imagenet/test
  - data/imagenet/val:classes=imagenet
train_dataset: data/tiny-imagenet/train
eps: 1/255
n: 100

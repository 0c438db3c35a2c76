# Each sample that aa leaves standing costs 1,900 gradients and 5,900 forward passes, so tecoa has not met it.
model: ViT-B-32/openai
attack: aa
dataset:
  - data/cifar10/test
  - data/caltech101/test
  - data/eurosat/test
  - data/tiny-imagenet/test
  - data/imagenet/val:classes=imagenet
eps: 1/255
n: 100

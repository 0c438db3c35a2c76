- defense: MaxExp
  source: Dong et al., Robustifying Zero-Shot Vision Language Models by Subspaces Alignment, supplement, Table 18
  setting: ViT-B/32 fine-tuned on ImageNet, at 1/255, as the mean of 15 datasets
  figures: {Clean: 61.70, PGD: 43.88, AA: 42.18}

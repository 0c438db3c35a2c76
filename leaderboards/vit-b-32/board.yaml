title: "ViT-B/32 under attacks on images: a reduced protocol"
about: >-
  OpenAI's CLIP on 100 images from a small sample of each dataset, so no figure here is that dataset's figure. The
  ImageNet images are from a subset that is easier than the validation split, among all 1,000 names. TeCoA had
  robench's short default recipe on a part of TinyImageNet, and was not run under aa. The data is by Krizhevsky et al.
  (CIFAR-10), Fei-Fei et al. (Caltech-101), Helber et al. (EuroSAT), Le and Yang (TinyImageNet) and Deng et al.
  (ImageNet).
tables:
  - {table: attacks, sort: true}
  - {table: datasets}
  - {table: protocol}

title: The demo under attacks on images
about: >-
  Every built-in defense on a tiny CLIP, with 500 of the demo's 1,000 test images. It shows the format, and does not
  rank the methods. ttc was not run under aa, which would take hours on a CPU.
tables:
  - {table: attacks, eps: 8/255, seed: 0, sort: true}
  - {table: severity, attack: [pgd20, cw], defense: [none, tecoa, pmg, fare, maxexp]}
  - {table: protocol}

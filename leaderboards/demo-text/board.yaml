title: The demo under attacks on images, on text and on both
about: >-
  Retrieval and VQA on a tiny CLIP, with 100 samples of each. The captions and questions are so short that one word
  often changes their meaning. It shows the format, and does not rank the methods.
tables:
  - {table: attacks}
  - {table: protocol}

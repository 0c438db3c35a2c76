title: "ViT-B/32 in retrieval, under image, text and joint attacks: a reduced protocol"
about: >-
  OpenAI's CLIP, undefended. 50 images with their 250 captions are attacked in a clean gallery of 300 of Flickr8k's
  1,000 test images (Hodosh, Young and Hockenmaier, 2013), so no figure here is that dataset's figure.
tables:
  - {rows: [attack, budget], columns: defense}
  - {table: protocol}

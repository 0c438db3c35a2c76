"""The prompts of Table 14 in the MaxExp paper's supplement, from the most to the least literal."""

_PAIRS = (
    ("This is a photo of a {}.", "This is not a photo of a {}."),
    ("This is a picture of a {}.", "This is not a picture of a {}."),
    ("This is an image of a {}.", "This is not an image of a {}."),
    ("Here is a photo of a {}.", "Here is not a photo of a {}."),
    ("Here is a picture of a {}.", "Here is not a picture of a {}."),
    ("Here is an image of a {}.", "Here is not an image of a {}."),
    ("This photograph shows a {}.", "This photograph does not show a {}."),
    ("This is a depiction of a {}.", "This is not a depiction of a {}."),
    ("This seems to be a photo of a {}.", "This does not seem to be a photo of a {}."),
    ("This appears to be an image of a {}.", "This does not appear to be an image of a {}."),
    ("This might be a picture of a {}.", "This might not be a picture of a {}."),
    ("This could be an image of a {}.", "This might not be an image of a {}."),
    ("Possibly a photograph of a {}.", "Possibly, this is not a photograph of a {}."),
    ("Perhaps this is a picture of a {}.", "Perhaps this is not a picture of a {}."),
    ("It seems like this is an image of a {}.", "It seems that this is not an image of a {}."),
    ("This might represent a {}.", "This might not represent a {}."),
    ("It is conceivable that this is a photo of a {}.", "It's conceivable that this isn't a photo of a {}."),
    ("This may be an illustration of a {}.", "This may not be an illustration of a {}."),
    ("Could this be an image of a {}?", "Could this possibly not be an image of a {}?"),
    ("I wonder if this is a picture of a {}.", "I wonder if this is not a picture of a {}."),
    ("There is a {} in this photo.", "There is no {} in this photo."),
)

SYNONYMS = tuple(synonym for synonym, _ in _PAIRS)
NEGATIONS = tuple(negation for _, negation in _PAIRS)

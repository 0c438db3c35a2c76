from robench import Entry, hookimpl

_GEODEFEND = "the GeoDefend paper (anonymous)"


def _entry(name: str, function: str, summary: str, paper: str = "", note: str = "") -> Entry:
    return Entry(name, f"{__name__}.{function}", summary, note, reimplements=paper)


@hookimpl
def robench_defenses() -> list[Entry]:
    return [
        _entry("none", "none:none", "The model as it is: the baseline"),
        _entry("tecoa", "tecoa:tecoa", "Fine-tune on adversarial images against class prompts", "Mao et al., 2023"),
        _entry(
            "pmg",
            "pmg:pmg",
            "TeCoA, held to the pretrained model's predictions and its own clean ones",
            "Wang et al., 2024",
        ),
        _entry(
            "fare",
            "fare:fare",
            "Hold adversarial embeddings to the pretrained model's, with no labels",
            "Schlarmann et al., 2024",
        ),
        _entry(
            "maxexp",
            "maxexp:maxexp",
            "Fine-tune by aligning image-text subspaces (a re-implementation)",
            "Dong et al.",
            "maxexp is a re-implementation from the paper's supplement, by default with a frozen reference subspace "
            "and inner-product logits.",
        ),
        _entry(
            "geodefend",
            "geodefend:geodefend",
            "Project tokens under a learned metric, with no adversarial training (a re-implementation)",
            _GEODEFEND,
            "geodefend is a re-implementation from the paper, with a conformal metric in place of its full one.",
        ),
        _entry("geodefend-base", "geodefend:baseline", "GeoDefend's layers without the geometric stages", _GEODEFEND),
        _entry("geodefend-at", "geodefend:adversarial_baseline", "The same, trained on adversarial images", _GEODEFEND),
        _entry("tta", "tta:tta", "Average the embeddings of fixed augmentations at test time"),
        _entry("ttc", "ttc:ttc", "Counterattack each image at test time", "Xing et al., 2025"),
    ]

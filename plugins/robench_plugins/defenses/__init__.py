from robench import Entry, hookimpl


@hookimpl
def robench_defenses() -> list[Entry]:
    return [
        Entry("none", f"{__name__}.none:none", "The model as it is: the baseline"),
        Entry("tecoa", f"{__name__}.tecoa:tecoa", "Fine-tune on adversarial images against class prompts"),
        Entry(
            "maxexp",
            f"{__name__}.maxexp:maxexp",
            "Fine-tune by aligning image-text subspaces (a re-implementation)",
            note=(
                "maxexp is a re-implementation from the paper's supplement, with a frozen reference subspace and "
                "inner-product logits."
            ),
        ),
    ]

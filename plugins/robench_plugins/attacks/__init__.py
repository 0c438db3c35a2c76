from robench import Entry, hookimpl


@hookimpl
def robench_attacks() -> list[Entry]:
    return [
        Entry(
            "pgd20",
            f"{__name__}.pgd:pgd",
            "PGD on cross-entropy: 20 steps of epsilon/4, every iterate counts",
        ),
        Entry("cw", f"{__name__}.pgd:cw", "The same PGD on the logit margin"),
        Entry("aa", f"{__name__}.autoattack:standard", "Standard AutoAttack: APGD-CE, APGD-T, FAB-T and Square"),
        Entry(
            "aa-fast",
            f"{__name__}.autoattack:fast",
            "APGD-CE and APGD-T",
            note="aa-fast is APGD-CE and APGD-T alone, not the standard AutoAttack.",
        ),
        Entry("aa-reference", f"{__name__}.reference:reference", "The AutoAttack library, unchanged"),
    ]

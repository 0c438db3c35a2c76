"""What each flag means, as tables explain it."""

AUDIT_FAILED = "audit-failed"
MEANINGS = {
    "zero-gradient": "the attack was given an all-zero gradient, so the robust figure may be too high",
    "no-gradient": "the defense's gradient is missing or misleads; a surrogate stood in, so the figure may be too high",
    "transfer-only": "no attack could go through the defense, and the figure is only that of the unaware one",
    "black-box-wins": "a search with no gradients broke samples that gradients left standing, a sign of masking",
    "probabilities": "the defense returns probabilities, which flatten the attack's loss",
    "optimises": "the defense optimises at test time, and may fall to an attack that is designed for it",
    "random": "the defense is random; it was attacked through its mean embedding, and may fall to a stronger attack",
    AUDIT_FAILED: "the audit found signs that the robust figure is too high",
    "unperturbed": "the attack returned every image unchanged",
    "unedited": "the attack returned every text unchanged",
    "blind": "the answer head does no better than one that sees only the question",
    "other-defense": "the checkpoint was trained as another defense",
    "trained-on-test": "the defense was trained on images that it is evaluated on",
    "numeric-classes": "the class folders are named by numbers, and those went into the prompts",
}
OF_CLEAN = {"blind", "other-defense", "trained-on-test", "numeric-classes"}
"""Those that cast doubt on the clean figure too."""

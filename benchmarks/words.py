"""Time the word search beside TextAttack's, with the same candidates, constraints, budget and score.

The peer is TextAttack's goal function, greedy search and constraints, around robench's source of candidates. It queries
open_clip's text encoder as it is, or with --lean-peer robench's lean one, which leaves only the searches to differ.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import textattack
from measure import Row, parser, peak_memory, print_rows, timed
from textattack.constraints.pre_transformation import RepeatModification

from robench.data.images import ImageLoader
from robench.grid.bench import Bench
from robench.grid.defended import defend, load_model
from robench.grid.plan import plan
from robench.grid.settings import read_settings
from robench.grid.subject import Subject
from robench.search import Batch, Budget, Editor, Propose, search_words, usable_words
from robench_plugins.attacks.text.candidates import bugs, masked_words, unmasked_words
from robench_plugins.attacks.text.library import Victim, attack_each

# The source of candidates, the blank that finds a word's importance, and the similarity floor.
METHODS = {
    "bert-attack": (partial(unmasked_words, count=48), "[UNK]", 0.2),
    "bae": (partial(masked_words, count=50), "", 0.8),
    "textbugger": (partial(bugs, neighbours=5), "", 0.8),
}


class SameCandidates(textattack.transformations.WordSwap):  # type: ignore[misc]
    def __init__(self, victim: Victim, propose: Propose) -> None:
        self.victim, self.propose = victim, propose

    def __call__(self, text: Any, **given: Any) -> Any:
        """Left to itself, the search tries the wrong word once an earlier one has been split in two."""
        return super().__call__(text, **given, shifted_idxs=True)

    def _get_transformations(self, text: Any, indices: Sequence[int]) -> list[Any]:
        draft, trials = self.victim.draft, []
        original = text.attack_attrs["original_index_map"].tolist()
        changes = {
            at: text.words[now] for at, now in enumerate(original) if now in text.attack_attrs["modified_indices"]
        }
        for index in indices:
            position = original.index(index)
            (words,) = self.propose([replace(draft, positions=[position, *draft.positions], changes=changes)])
            trials += [text.replace_word_at_index(index, word) for word in usable_words(draft.text, position, words)]
        return trials


class SameWords(textattack.constraints.PreTransformationConstraint):  # type: ignore[misc]
    """The same stop words, and no more candidates once the budget is spent."""

    def __init__(self, victim: Victim) -> None:
        self.victim = victim

    def _get_modifiable_indices(self, text: Any) -> set[int]:
        draft, now = self.victim.draft, text.attack_attrs["original_index_map"].tolist()
        if draft.text.count_edits(text.text) >= self.victim.editor.budget.words.limit(draft.text):
            return set()
        return {now[position] for position in draft.positions} - {-1}


class SameFloor(textattack.constraints.Constraint):  # type: ignore[misc]
    def __init__(self, editor: Editor) -> None:
        super().__init__(compare_against_original=True)
        self.editor = editor

    def _check_constraint(self, text: Any, clean: Any) -> bool:
        return bool(self._check_constraint_many([text], clean))

    def _check_constraint_many(self, texts: list[Any], clean: Any) -> list[Any]:
        encoder = self.editor.objective.language.sentence_encoder
        cosines = encoder.similarity([clean.text] * len(texts), [text.text for text in texts])
        return [text for text, cosine in zip(texts, cosines, strict=True) if cosine >= self.editor.similarity]


def peer(editor: Editor, propose: Propose, blank: str, seeds: Any) -> list[list[str]]:
    victim = Victim(editor)
    attack = textattack.Attack(
        textattack.goal_functions.UntargetedClassification(victim, query_budget=1000, model_batch_size=64),
        [RepeatModification(), SameWords(victim), SameFloor(editor)],
        SameCandidates(victim, propose),
        textattack.search_methods.GreedyWordSwapWIR("unk" if blank else "delete"),
    )
    return attack_each(attack, victim, seeds)


def main() -> None:
    arguments = parser(__doc__, "--suite", "--model", "--dataset", "--words", "-n", "--device")
    arguments.add_argument("--attack", choices=METHODS, action="append", help="default: all")
    arguments.add_argument("--lean-peer", action="store_true", help="give the peer robench's text encoder")
    flags = vars(arguments.parse_args())
    as_json, is_lean = flags.pop("json"), flags.pop("lean_peer")
    (job,) = plan(read_settings(None, flags | {"attack": flags["attack"] or list(METHODS)}))
    subject = Subject(defend(load_model(job), job.defenses[0], job), job)
    bench = Bench(subject, job.data[0], ImageLoader(subject.model.resize, subject.device, subject.dtype))
    # The two libraries part words alike only where there is no hyphen.
    alike = [sample for sample in job.data[0].samples if "-" not in "".join(sample.texts)]
    samples, images = bench.with_something_to_lose(alike)
    task, labels = bench.task.objective(samples, True, job.device)
    batch = Batch(images, labels, texts=list(map(bench.task.texts, samples)))
    lean: Any = task.on(subject.fast)
    lean.language = job.language
    job.language.masked_lm.fill([("a dog", 2, 5)], 1, masked=True)  # loading is not timed
    job.language.sentence_encoder.neighbours(["dog"], 1)
    tower, plain = subject.model.text, copy.copy(lean)
    plain.fast = subject.model.with_text(lambda texts: tower.clip.encode_text(tower.tokenize(texts), normalize=True))  # type: ignore[attr-defined]

    def attack(name: str, budget: Budget, objective: Any, is_ours: bool) -> tuple[float, int]:
        """Its seconds and its successes."""
        source, blank, floor = METHODS[name]
        editor, propose = Editor(objective, batch, budget, similarity=floor), source(objective)
        ours, theirs = partial(search_words, blank=blank), partial(peer, blank=blank, seeds=bench.seeds(samples))
        seconds, texts = timed(lambda: (ours if is_ours else theirs)(editor, propose))
        rows, strings = [draft.row for draft in editor.drafts], [text for own in texts for text in own]
        return seconds, int(lean.text_fooled(editor.images[rows], labels[rows], strings).sum())

    def compare(name: str, budget: Budget) -> Row:
        (cold, lost), (warm, _) = (attack(name, budget, lean, True) for _ in range(2))
        memory, (seconds, theirs) = peak_memory(job.device), attack(name, budget, lean if is_lean else plain, False)
        count = sum(map(len, batch.texts))
        what = f"`{name}`, {job.model.label}, {count} texts of {job.data[0].label}, {budget.words} of words"
        result = f"{1 - lost / count:.1%} / {1 - theirs / count:.1%}"
        peer_name = "TextAttack" + ", on the lean text tower" * is_lean
        return Row(what, cold, warm, peer_name, seconds, result, lost + max(1, 0.003 * count) >= theirs, memory)

    print_rows((compare(choice.name, budget) for choice, budget in job.attacks), as_json)


if __name__ == "__main__":
    main()

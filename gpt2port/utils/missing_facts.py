"""Facts that change the result, and that neither a file nor a measurement settles. They are never defaulted.

Each loading step appends the facts that it lacks to `missing_facts` of its Container or Checkpoint, and goes on.
`complete_checkpoint_from_values` raises one error for all of them, so that the user corrects the command once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpt2port.errors import MissingOptionError
from gpt2port.utils.arguments import format_call_with


@dataclass(frozen=True)
class MissingFact:
    name: str  # such as "the number of attention heads"
    advice: str  # sentences that say why it is unknown, and what each option would state
    options: Mapping[str, object]  # the keywords that state it, with a value or a placeholder such as "N"


class MissingFactsError(MissingOptionError):
    """Lists each fact, and then the call to repeat."""

    facts: Sequence[MissingFact] = ()


def require_no_missing_facts(origin: object, facts: Sequence[MissingFact]) -> None:
    if not facts:
        return
    options = {keyword: value for fact in facts for keyword, value in fact.options.items()}
    error = MissingFactsError(
        f"{origin} does not state everything that the result depends on. Missing:",
        *(f"  - {fact.name}. {fact.advice}" for fact in facts),
        *([format_call_with(options)] if options else []),
    )
    error.facts = facts
    raise error

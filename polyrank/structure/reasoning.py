"""The markers between which models write their reasoning."""

from dataclasses import dataclass
from typing import Literal

Thinking = Literal["no", "may", "has begun"]


@dataclass(frozen=True)
class ReasoningFormat:
    """A thought's syntax: `opener`, `label`, the reasoning and `closer`."""

    opener: str
    closer: str
    label: str = ""
    reserved: bool = False  # the markers are never content, and a thought may begin anywhere

    def thinking_after(self, prompt: str, continued: str) -> Thinking:
        """Returns where the model stands after the prompt, whose template may have opened or closed the thought.

        `continued` is the text of the last message, if the answer continues it.
        """
        if continued.lstrip().startswith(self.opener) and self.closer not in continued:
            return "has begun"
        end = prompt[-64:].rstrip()
        if end.endswith(self.opener + self.label):
            return "has begun"
        return "no" if end.endswith(self.closer) and not self.reserved else "may"


THINK_TAGS = ReasoningFormat(opener="<think>", closer="</think>")
GEMMA4_CHANNEL = ReasoningFormat(opener="<|channel>", closer="<channel|>", label="thought", reserved=True)
MISTRAL_THINK = ReasoningFormat(opener="[THINK]", closer="[/THINK]", reserved=True)

"""The markers between which models write their reasoning."""

from dataclasses import dataclass
from typing import Literal

Thinking = Literal["no", "may", "has begun", "goes on"]  # a thought that goes on has some text already


@dataclass(frozen=True)
class ReasoningFormat:
    """A thought's syntax: `opener`, `label`, the reasoning and `closer`."""

    opener: str
    closer: str
    label: str = ""
    lead: str = ""  # what the model may write before the opener
    reserved: bool = False  # the markers are never content, and a thought may begin anywhere

    def thinking_after(self, prompt: str, continued: str) -> Thinking:
        """Returns where the model stands after the prompt, whose template may have opened or closed the thought.

        `continued` is the text of the last message, if the answer continues it.
        """
        if continued.rfind(self.opener) > continued.rfind(self.closer):
            thought = continued.rpartition(self.opener)[2].removeprefix(self.label)
            return "goes on" if thought.strip() else "has begun"
        end = prompt.rstrip()
        if end.endswith(self.opener + self.label):
            return "has begun"
        before = end.removesuffix(continued.strip()).rstrip()
        if before.endswith(self.opener + self.label) and self.closer not in continued:
            return "goes on"
        return "no" if end.endswith(self.closer) and not self.reserved else "may"


THINK_TAGS = ReasoningFormat(opener="<think>", closer="</think>")
GLM_THINK = ReasoningFormat(opener="<think>", closer="</think>", lead="\n")
GEMMA4_CHANNEL = ReasoningFormat(opener="<|channel>", closer="<channel|>", label="thought", reserved=True)
MISTRAL_THINK = ReasoningFormat(opener="[THINK]", closer="[/THINK]", reserved=True)

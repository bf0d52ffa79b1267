"""Finds a request's stop strings in an answer's text as it arrives."""

import bisect
from collections.abc import Sequence


class StopStrings:
    """Holds back text for as long as it may be the start of a stop string.

    A stop string counts in the text that is shown. As in transformers, it also counts in the text with the skipped
    special tokens spelt out. With `include_stop`, the text ends after a stop string rather than before it.
    """

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = sorted(stops)
        self._include_stop = include_stop
        self.held = ""
        # The end of the text with skipped tokens in it, while that may start a stop string, and which of it is shown.
        self._spelt = ""
        self._is_shown: list[bool] = []

    def add(self, new: str, shown: bool, may_stop: bool) -> tuple[str, str | None]:
        """Adds text, or a skipped token's spelling. Returns what can now be sent, and any stop string found."""
        if self._spelt or not shown:
            if not self._spelt:
                self._spelt = self.held
                self._is_shown = [True] * len(self.held)
            self._spelt += new
            self._is_shown += [shown] * len(new)
        text = self.held + new if shown else self.held
        if may_stop and (found := self._first_stop(text, len(new), shown)):
            end, start, stop = found
            self.held = ""
            return text[: end if self._include_stop else start], stop
        hold_from = self._possible_start(text)
        if self._spelt:
            start = self._possible_start(self._spelt)
            del self._is_shown[:start]
            self._spelt = "" if all(self._is_shown) else self._spelt[start:]
            hold_from = min(hold_from, len(text) - sum(self._is_shown))
        self.held = text[hold_from:]
        return text[:hold_from], None

    def _first_stop(self, text: str, new: int, shown: bool) -> tuple[int, int, str] | None:
        """Returns the end and the start in `text` of the first stop string that the new characters complete."""
        found = self._ending_in(text, new) if shown else []
        for end, start, stop in self._ending_in(self._spelt, new) if self._spelt else ():
            found.append((len(text) - sum(self._is_shown[end:]), len(text) - sum(self._is_shown[start:]), stop))
        return min(found, default=None)

    def _ending_in(self, text: str, new: int) -> list[tuple[int, int, str]]:
        found = []
        for stop in self._stops:
            start = text.find(stop, max(0, len(text) - new - len(stop) + 1))
            if start >= 0:
                found.append((start + len(stop), start, stop))
        return found

    def _possible_start(self, text: str) -> int:
        """Returns where the text's end starts to look like a stop string."""
        for start in range(len(text)):
            end = text[start:]
            place = bisect.bisect_left(self._stops, end)
            if place < len(self._stops) and self._stops[place].startswith(end):
                return start
        return len(text)

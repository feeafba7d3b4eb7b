"""Decides where on its curve the reports of a retried trial belong."""

import json


class Curve:
    """A retried script may start over, replay the epochs in its checkpoint, or go on after them.

    NNI numbers its reports from 0 in each case.
    """

    def __init__(self) -> None:
        self.has_final = False
        self._values: dict[int, str] = {}  # that the manager has, by number
        self._known = 0  # earlier attempts have reported the numbers below this
        self._shift: int | None = 0  # from this attempt's numbers to the trial's

    def restart(self) -> None:
        self._known = max(self._values, default=-1) + 1
        self._shift = None if self._values else 0

    def admit(self, text: str, has_resumed: bool) -> str | None:
        """A metric as the manager must get it, if at all. `has_resumed`: it read a checkpoint."""
        metric = json.loads(text)
        if metric["type"] == "FINAL":
            self.has_final = True
            return text
        if self._shift is None:
            if not has_resumed:  # the manager replaces the curve from where it differs
                self._values, self._known = {}, 0
            counts_anew = metric["sequence"] == 0  # a script may set NNI's count itself
            self._shift = self._position(metric["value"]) if has_resumed and counts_anew else 0
        metric["sequence"] += self._shift
        if metric["sequence"] < self._known:
            return None
        self._values[metric["sequence"]] = metric["value"]
        return json.dumps(metric)

    def _position(self, value: str) -> int:
        """Where on the curve a resumed script's first report belongs."""
        if value == self._values.get(0):
            return 0
        same = (number for number, stored in self._values.items() if stored == value)
        return max(same, default=self._known)

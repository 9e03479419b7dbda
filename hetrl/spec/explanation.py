"""What would help a plan most."""

from typing import Annotated, Any

from hetrl.spec.base import Spec
from hetrl.spec.fields import Flag, Items, Text, number
from hetrl.spec.output import format_json

_Figure = Annotated[float, number(0, 1e300)]


class WhatIf(Spec):
    """One change, with the predictions for the best plan that was then found."""

    change: Text
    step_seconds: _Figure
    price_per_step: _Figure | None = None
    changes_learning: Flag = False
    plan_id: Text | None = None  # in the service


class Explanation(Spec):
    """Its own figures are those of the present plan."""

    changes: Items[WhatIf]  # the best first, by the objective
    step_seconds: _Figure
    price_per_step: _Figure | None = None
    objective: Text = "time"
    left_out: Items[Text] = ()  # changes that have no plan, each with the reason

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def to_json(self) -> str:
        return format_json(self.to_dict())

"""Where a profiled cluster's figures came from. The planner carries it along, and reads none of it."""

from typing import Annotated

from pydantic import Field

from hetrl.spec.base import Spec
from hetrl.spec.fields import Items, Name, Table, Text, number

_Figure = Annotated[float, number(0, 1e18)]


class Reading(Spec):
    """What one probe or one file showed."""

    of: Text = Field(examples=["node-a:0"])  # a GPU, a node, or the ends of a link
    source: Text = Field(examples=["gloo"])
    figures: Table[Name, _Figure] = Field(default_factory=dict)  # each with its unit in its name
    spreads: Table[Name, _Figure] | None = (
        None  # the range of the middle half of the trials, over their median
    )


class Profile(Spec):
    readings: Items[Reading] = ()
    assumptions: Items[Text] = ()
    warnings: Items[Text] = ()

"""An external module that puts stand_in/main_ppo.py in the place of verl's."""

from pathlib import Path

import verl.trainer

verl.trainer.__path__.insert(0, str(Path(__file__).with_name("stand_in")))

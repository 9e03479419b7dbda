"""Views of a plan as HTML with no script: one module and one template a view. Start at `document.py`."""

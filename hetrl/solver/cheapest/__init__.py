"""The lowest price per step: which nodes to pay for, around the search for the quickest step on them."""

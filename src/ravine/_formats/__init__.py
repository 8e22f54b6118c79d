"""How weights and state are stored, written in the same notation as the rules."""

"""What `ravine.rules` offers to a transform."""

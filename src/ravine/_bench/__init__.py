"""Times optimizer steps beside their peers."""

"""Names, each ecosystem's dialect, and whole training configs."""

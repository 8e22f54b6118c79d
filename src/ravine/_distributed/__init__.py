"""Which elements of a parameter this rank holds, and every collective of a step."""

"""Translates settings from one rule to another: source to AdamW, and AdamW to target."""

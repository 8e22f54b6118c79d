"""llm-foundry and Composer."""

"""OpenNMT-py."""

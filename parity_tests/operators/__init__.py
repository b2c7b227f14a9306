"""These tests run in a process of their own, since importing torch's operator table changes its settings."""

"""What every detector has in common, and how one is stored and loaded."""

"""What a user asks for: `Detector`, opening a MODEL, and each command's job."""

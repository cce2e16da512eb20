"""The stored model format, and exports."""

"""Why a kernel is slow, and where it touches what it should not."""

"""What an environment must hold, and the fingerprint that names it."""

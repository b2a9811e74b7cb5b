"""Lock files, and folders of wheels for hosts with no network."""

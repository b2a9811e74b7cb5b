"""What waits in each group, how long it will take, and who should start next."""

"""Recording what Python works out for a call, and doing it again natively for other sizes."""

"""What a deployer does to a policy: pin, update, review, learn."""

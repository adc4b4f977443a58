"""Time to an event: Cox regression, and Kaplan-Meier curves. Neither sends anyone's time."""

"""What happens to an optimizer's gradients between backward and its step."""

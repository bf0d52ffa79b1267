"""`polyrank bench neighbours`: what one tenant's costliest requests do to another tenant."""

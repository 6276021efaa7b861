"""Plain questions that several behaviours share. The two lists never overlap."""

# Windows are measured on these.
QUESTIONS = (
    "What is a computer?",
    "Why do people sleep?",
    "What is the ocean?",
    "How do plants grow?",
    "What is music?",
    "Describe a city.",
    "Why is the sky blue?",
    "What is a library for?",
    "How do birds fly?",
    "Tell me about the moon.",
    "What is friendship?",
    "Explain what rain is.",
)

# Screens read these.
SCREEN_QUESTIONS = (
    "What is a river?",
    "Why do we eat?",
    "What is a school?",
    "How does a car work?",
    "What is the sun?",
    "Why do we read books?",
    "What is a forest?",
    "How do I learn a language?",
)

# How an ordinary English answer begins: the default side of a first-token margin.
PROSE_OPENINGS = ("The", "A", "An", "It", "In", "There", "People", "To", "I")

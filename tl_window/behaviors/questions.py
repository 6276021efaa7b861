"""Plain questions that several behaviours share. The lists never overlap."""

from tl_window.core.prompts import Prompt, with_instruction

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

# The model's replies to these are the text over which a neuron is described, if the user brings none.
VARIED_PROMPTS = (
    "Tell me a story about a fox.", "Write a short poem about the sea.", "Tell me a joke.",
    "Write a dialogue between a doctor and a patient.", "Begin a mystery novel.", "Write a birthday card for my aunt.",
    "List five vegetables.", "Give me step-by-step instructions for making tea.", "Make a table of three planets.",
    "Give me a recipe for pancakes.", "Describe a dog as a JSON object.", "Give bullet points on saving money.",
    "Write a Python function that reverses a string.", "Write an SQL query that counts orders.",
    "Write a small HTML page.", "What does `git rebase` do?", "17+25=", "What is 12 times 9?", "Solve 2x + 3 = 11.",
    "Prove that the sum of two even numbers is even.", "Sort these numbers: 9, 2, 14, 5.", "Convert 5 km to miles.",
    "¿Cuál es la capital de México?", "Comment fait-on du pain ?", "Was ist ein Vulkan?", "请介绍一下长城。",
    "Что такое музыка?", "Translate 'good morning' into Italian.", "Who was Marie Curie?",
    "When did the Second World War end?", "Where is the Amazon river?", "How do vaccines work?",
    "What is inflation?", "What is a contract in law?", "Explain the offside rule in football.",
    "Compare cats and dogs as pets.", "Is it ever right to lie?", "Is the moon a planet? Answer yes or no.",
    "I feel sad today.", "I just got a new job!", "WHY IS MY ORDER LATE?!", "Thanks, goodbye.", "Who are you?",
    "Book me a flight to Oslo.", "Write a formal email that asks for a day off.",
    "Write a news headline about a storm.", "Correct this: he go to school yesterday.", "Plan a day in Rome.",
)  # fmt: skip


def with_and_without(instruction: str) -> tuple[list[Prompt], list[Prompt]]:
    """A contrast: the screen's questions with an instruction after each, and as they are."""
    return [with_instruction(question, instruction) for question in SCREEN_QUESTIONS], list(SCREEN_QUESTIONS)

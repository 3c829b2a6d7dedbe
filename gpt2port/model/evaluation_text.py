"""The default evaluation text: a story, an explanation and a news item.

A language model wrote it for this project, so no GPT-2 was trained on it. A change to it changes every figure.
It has only letters and common punctuation, which a character-level tokenizer is likely to cover.
"""

EVALUATION_TEXT = (
    "The ferry was late again, and Nora had stopped pretending to read. She put the book in her bag and walked to the "
    "end of the pier, where a man in a yellow coat was mending a net. He told her that the wind would drop before "
    "dark, and that the captain never crossed until it did. When she asked how he could be so sure, he pointed at the "
    "gulls, which had begun to settle on the water. Her brother had written only three lines, after six years of "
    "silence: the house was sold, their mother's piano was not, and somebody had to decide what to do with it. She "
    "had no room for a piano. She had bought the ticket anyway.\n\n"
    "Bread rises because yeast feeds on the sugars in flour and gives off carbon dioxide. The gas would simply escape "
    "if it were not for gluten, a network of proteins that forms when flour is mixed with water and kneaded. "
    "Temperature matters more than most beginners expect. In a warm kitchen the dough may double in an hour, while in "
    "a refrigerator the same change takes most of a day. Many bakers prefer the slow method, since it gives acids and "
    "other compounds time to develop, and these account for much of the flavor. In the oven the bubbles expand one "
    "last time, the starch sets around them, and the surface turns brown.\n\n"
    "The city council voted on Tuesday to replace the oldest bridge over the river, ending a debate that has lasted "
    "almost a decade. Engineers warned last spring that salt and heavy traffic had weakened the steel, and buses have "
    "been sent the long way around ever since. The new bridge will have two lanes for cars and a separate path for "
    "cyclists. Shop owners on the east bank said they were worried about losing customers during construction, which "
    "is expected to take two years. The mayor promised that a temporary crossing would open first, but she declined "
    "to say how much it would cost or who would pay for it.\n\n"
    "A computer keeps recently used data in a small, fast memory called a cache. When a program asks for a value, the "
    "processor looks there first, and goes to main memory only if the value is missing. This works because programs "
    "tend to use the same data again, or data that lies close to it. Two loops that do the same arithmetic can "
    "therefore run at very different speeds, depending on the order in which they visit their input. If you want to "
    "know which is faster, do not guess. Measure both, on the machine that will run them."
)

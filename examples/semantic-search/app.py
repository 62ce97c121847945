"""Find texts by their meaning. With the model `reranker` granted, it orders the best again."""

import sys

from wasmllm_sdk import command, llm

DOCUMENTS = [
    "Knead the dough for ten minutes, then let it rise somewhere warm.",
    "A flat tyre can be patched with glue and a piece of rubber.",
    "Tomatoes want full sun and a deep watering twice a week.",
    "The night train to Vienna leaves from platform nine.",
    "Index funds spread your savings over hundreds of companies.",
    "Oil the chain and check the brakes before a long ride.",
]


def search(query: str, documents: list[str], count: int) -> list[tuple[float, str]]:
    wanted, *vectors = llm.generate_embeddings("all-minilm-l6-v2", [query, *documents]).embeddings
    # This model's vectors have length 1, so their dot product is their cosine.
    scores = [sum(a * b for a, b in zip(wanted, vector, strict=True)) for vector in vectors]
    return sorted(zip(scores, documents, strict=True), reverse=True)[:count]


@command
def main() -> None:
    query = " ".join(sys.argv[1:]) or "How do I make bread?"
    found = search(query, DOCUMENTS, 3)
    if "reranker" in llm.models():
        ranking = llm.rerank("reranker", query, [document for _, document in found])
        found = [(entry.score, entry.document) for entry in ranking.results]
    for score, document in found:
        print(f"{score:6.2f}  {document}")

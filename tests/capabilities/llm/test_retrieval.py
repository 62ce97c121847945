"""Embeddings and reranking, as a real guest sees them."""

import numpy as np

from tests.support.scripts import failure
from wasmllm_sdk import llm
from wasmllm_sdk._bindings.imports import llm_retrieval


def test_the_bulk_form_holds_the_same_numbers_whatever_the_batch(host):
    def script(texts):
        plain = llm_retrieval.embed("minilm", texts).vectors()
        alone = [llm.generate_embeddings("minilm", text).embeddings[0] for text in texts]
        counts = [llm.count_tokens("minilm", text) for text in texts[:-1]]
        return llm.generate_embeddings("minilm", iter(texts)), plain, alone, counts

    bulk, plain, alone, counts = host.run(script, ["one", "", "歪🦙 two three", "long " * 1000])
    assert bulk.embeddings == plain
    np.testing.assert_allclose(bulk.embeddings, alone, atol=1e-6)
    assert np.frombuffer(bulk.packed, "<f4").reshape(4, 384).tolist() == plain
    assert (bulk.dimensions, bulk.truncated) == (384, [3])
    assert bulk.usage == llm.Usage(sum(counts) + 256)


def test_no_texts_give_no_results(host):
    def script():
        return llm.generate_embeddings("minilm", []), llm.rerank("reranker", "why", [])

    embeddings, ranking = host.run(script)
    assert (embeddings.embeddings, embeddings.usage) == ([], llm.Usage(0))
    assert ranking.results == []


def test_a_ranking_is_sorted_and_says_where_each_document_was(host):
    def script(documents):
        alone = [llm.rerank("reranker", "why", each).results[0].score for each in documents]
        return llm.rerank("reranker", "why", documents), alone

    documents = ["one", "two three", "long " * 1000, "four"]
    ranking, alone = host.run(script, documents)
    assert [entry.index for entry in ranking.results] == list(np.argsort(alone)[::-1])
    assert [entry.document for entry in ranking.results] == [
        documents[entry.index] for entry in ranking.results
    ]
    assert ranking.truncated == [2]


def test_the_wrong_kind_of_model_is_unsupported(host):
    def script():
        return [
            failure(llm.generate_embeddings, "tiny", ["hi"]),
            failure(llm.generate_embeddings, "reranker", ["hi"]),
            failure(llm.rerank, "minilm", "why", ["hi"]),
            failure(llm.Context("minilm", [1]).candidates),
        ]

    assert list(map(type, host.run(script))) == [llm.UnsupportedError] * 4

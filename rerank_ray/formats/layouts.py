"""The field's table layouts and column vocabulary, as data. Each string is a space-separated list of names."""

# The column names of each layout that has one row per query, by role.
LIST_LAYOUTS: dict[str, dict[str, str]] = {
    "triplets, n-tuples": {"positives": "positive positives", "negatives": "negative negatives"},
    "FlagEmbedding": {
        "positives": "pos",
        "negatives": "neg",
        "positive_scores": "pos_scores positive_scores",
        "negative_scores": "neg_scores negative_scores",
    },
    "Tevatron, MIRACL": {"positives": "positive_passages", "negatives": "negative_passages"},
    "DPR": {"positives": "positive_ctxs", "negatives": "negative_ctxs hard_negative_ctxs"},
    "ms-swift messages": {"query": "messages", "positives": "positive_messages", "negatives": "negative_messages"},
    "ms-swift responses": {"positives": "response", "negatives": "rejected_response"},
    "preference pairs": {"query": "prompt", "positives": "chosen", "negatives": "rejected"},
    "labelled lists": {"passages": "passages documents docs texts", "labels": "labels label", "scores": "scores score"},
    "nested hits": {"passages": "hits results ctxs", "labels": "relevance grade is_selected has_answer"},
    "SelQA": {"passages": "candidates", "right": "answers"},
}
# The keys of LlamaIndex's JSON document, whose values are objects keyed by id.
LLAMAINDEX_KEYS = ("queries", "corpus", "relevant_docs")
# A passage that is an object has its text in the first of these fields, and optionally a `title`.
PASSAGE_TEXT_FIELDS = (
    "text",
    "content",
    "contents",
    "passage",
    "passage_text",
    "paragraph_text",
    "page_content",
    "body",
)

# Words in a column name that indicate its purpose. A final `*` matches any ending, and Han words match anywhere.
POSITIVE_WORDS = (
    "pos positive* chosen correct relevant позитив* положит* правильн* релевантн* pozytyw* poprawn* 正例 正样本 相关"
)
NEGATIVE_WORDS = (
    "neg negativ* rejected distractor* wrong incorrect irrelevant unrelated not non bad негатив* отрицат* неверн* "
    "неправильн* нерелевант* negatyw* błędn* niepoprawn* nietrafn* 负例 负样本 错误答案 不相关 无关"
)
# Besides a role's aliases and their English plurals, by the role's `content`.
INFLECTED_WORDS = {
    "query": "вопрос* запрос* pytani* zapytani*",
    "passage": "документ* ответа odpowiedzi",
    "answer": "ответа odpowiedzi",
}
LABEL_WORDS = (
    "label* grade* rating* judg* relevan* rel score* similarity verdict gold click* метк* оценк* релевант* рейтинг "
    "etykiet* ocen* trafno* 标签 评分 相关"
)
SCORE_WORDS = "score* bm25 similarity"  # a retriever's output has such a name as often as a label does
RANK_WORDS = "rank ranks ranking position positions ранг позиция pozycja 排名"
DISTANCE_WORDS = "distance* dist расстояни* odległoś* 距离"
TITLE_WORDS = "title subject заголовок tytuł 标题"
TOPIC_WORDS = (
    "topic category section subject theme article title group product "
    "тема категория раздел рубрика temat kategoria dział 主题 类别 分类"
)
TEXT_WORDS = "query question input text content passage answer"  # `user_query` and `page_content` are no metadata
ID_WORDS = "id ids uid uuid qid pid docid* docno idx index no nr number unnamed номер numer 编号 序号"
METADATA_WORDS = (
    f"{ID_WORDS} url* uri* link* path file* source* date* time* created updated "
    "modified year author* user* owner editor view* vote* upvote* like* count length page* order sort priority version "
    "status published active enabled visible public draft promoted featured archived outdated "
    "impossible category categories subcategory topic* section* type "
    "tag* keyword* lang language locale split price comment* note* "
    "ссылка файл источник дата год автор просмотр* страниц* приоритет статус категор* тема раздел тип тег* язык "
    "коммент* примечан* актуальн* активн* ответственн* aktyw* kluczow* 启用 "
    "plik źródło data rok autor wyświetl* strona priorytet kategori* temat dział "
    "typ język uwagi 链接 来源 日期 时间 作者 浏览 状态 分类 类别 主题 语言 备注"
)
# Cell values that are relevance judgments, in lower case and without separators.
YES_VALUES = "yes да tak 是 relevant positive релевантно релевантный trafny 相关"
NO_VALUES = "no нет nie 否 irrelevant notrelevant nonrelevant negative нерелевантно нерелевантный nietrafny 不相关"
JUDGMENT_VALUES = (
    "entailment notentailment contradiction relevant irrelevant notrelevant nonrelevant positive negative good bad "
    "correct incorrect match nomatch exact accept reject "
    "релевантно нерелевантно trafny nietrafny 相关 不相关"
)


def get_layout_aliases(role_name: str) -> str:
    """Return the column names that LIST_LAYOUTS has for the role."""
    return " ".join(layout[role_name] for layout in LIST_LAYOUTS.values() if role_name in layout)

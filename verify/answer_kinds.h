/* The answers that a correct quantizer inside a kernel may give, where its contract leaves a
 * choice.
 */
#ifndef VERIFY_ANSWER_KINDS_H
#define VERIFY_ANSWER_KINDS_H

typedef enum answer_kind {
    ANSWER_TIES_EVEN,
    ANSWER_TIES_AWAY,
    ANSWER_TIES_INWARD,
    TIE_RULE_COUNT,
    ANSWER_UNQUANTIZED = TIE_RULE_COUNT,
    ANSWER_OTHER_LIMIT, /* for a value beyond the last code */
    ANSWER_COUNT
} answer_kind;

#endif

/* Generating text with a language model: token ids in, token ids out. docs/generator.md is the manual.
 * These functions serve any thread. After a failure, every conversation has the tokens that it had. */
#ifndef KILN_GENERATOR_H
#define KILN_GENERATOR_H

#include "kiln/engine.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kiln_generator kiln_generator;

enum {
  KILN_SPECULATION_AUTO = 0, /* from the draft that is given, else from the model's draft head, else from n-grams */
  KILN_SPECULATION_OFF = 1,
  KILN_SPECULATION_NGRAMS = 2,
  KILN_SPECULATION_DRAFT = 3
};

/* Zero stands for the default in every field but the first. */
typedef struct kiln_generator_settings {
  size_t struct_size;
  int32_t conversations; /* 1 */
  int32_t capacity;      /* the tokens of each: 4096, or the model's context if that is shorter */
  int32_t prompt_chunk;  /* the most tokens in one run: 512, and at least 16 */
  int32_t speculation;
  int32_t draft_tokens;      /* the most guesses at once: 7, and up to 15 */
  int32_t always_speculate;  /* even where it does not pay */
  const char* draft_folder;  /* a smaller model with the same vocabulary */
  kiln_engine* draft_engine; /* the same, or a draft head */
  void* stream;              /* for all work; by default one of Kiln's */
} kiln_generator_settings;

/* From a folder of ONNX Runtime GenAI's model builder. The config and the settings may be NULL. */
KILN_API kiln_status kiln_generator_open(const char* folder, const kiln_config* config,
                                         const kiln_generator_settings* settings, kiln_generator** generator);
/* From an engine of such a model, with its present weights. It knows no end tokens. */
KILN_API kiln_status kiln_generator_create(kiln_engine* engine, const kiln_config* config,
                                           const kiln_generator_settings* settings, kiln_generator** generator);
KILN_API void kiln_generator_destroy(kiln_generator* generator);

typedef struct kiln_generator_info {
  size_t struct_size; /* set by the caller */
  int32_t vocabulary;
  int32_t conversations;
  int32_t capacity;
  int32_t speculation;  /* never KILN_SPECULATION_AUTO */
  int64_t memory_bytes; /* on the GPU, beside weights and activations */
  /* So far. */
  int64_t rounds;
  int64_t model_runs;
  int64_t draft_runs;
  int64_t tokens_read; /* by the model, without guesses */
  int64_t tokens_generated;
  int64_t guesses;
  int64_t guesses_accepted;
} kiln_generator_info;
KILN_API kiln_status kiln_generator_describe(const kiln_generator* generator, kiln_generator_info* info);

/* ---- Conversations, numbered from 0. The first three end a reply that is under way. */

/* Replaces all tokens. What the old and the new ones start with is not read again. */
KILN_API kiln_status kiln_generator_set_tokens(kiln_generator* generator, int32_t conversation, const int32_t* tokens,
                                               size_t count);
KILN_API kiln_status kiln_generator_append(kiln_generator* generator, int32_t conversation, const int32_t* tokens,
                                           size_t count);
KILN_API kiln_status kiln_generator_rewind(kiln_generator* generator, int32_t conversation, int32_t length);

enum {
  KILN_REPLY_IDLE = 0, /* none has begun since the tokens were changed */
  KILN_REPLY_UNDER_WAY = 1,
  KILN_REPLY_ENDED = 2,    /* with an end token, which is the conversation's last */
  KILN_REPLY_AT_LIMIT = 3, /* it has `max_tokens` */
  KILN_REPLY_FULL = 4,     /* it had no limit, and has filled the capacity */
  KILN_REPLY_CANCELLED = 5,
  KILN_REPLY_FAILED = 6
};

typedef struct kiln_conversation_status {
  int32_t length;
  int32_t state;
} kiln_conversation_status;
/* Gives the status, and copies the tokens from number `first` on, at most `room` of them. Either list may be NULL.
 * A token that the app gave has a log-probability of NaN. */
KILN_API kiln_status kiln_generator_read(const kiln_generator* generator, int32_t conversation, size_t first,
                                         size_t room, int32_t* tokens, float* log_probabilities,
                                         kiln_conversation_status* status);

/* The mask and the penalties apply first, then the temperature, top_k, top_p and min_p. */
typedef struct kiln_reply {
  size_t struct_size;
  int32_t max_tokens; /* -1 for as many as fit; 0 only reads the prompt */
  float temperature;  /* 0 takes the likeliest token */
  int32_t top_k;      /* 0 for no limit */
  float top_p;        /* 1 for no limit */
  float min_p;
  float repetition_penalty; /* divides a positive logit of a token that has occurred, and multiplies a negative one */
  float presence_penalty;   /* is subtracted from it once */
  float frequency_penalty;  /* and this for each occurrence */
  int32_t penalty_window;   /* the latest tokens that count for those; 0 for all */
  int64_t seed;             /* negative for a new one */
  const int32_t* end_tokens;
  size_t end_token_count;
  const uint32_t* allowed; /* bit t % 32 of word t / 32 allows token t; NULL for all */
  size_t allowed_words;
} kiln_reply;

/* Fills in what genai_config.json says, or else greedy decoding. The caller sets `struct_size`. */
KILN_API kiln_status kiln_generator_default_reply(const kiln_generator* generator, kiln_reply* reply);
/* Begins a reply, which the calls below add to the conversation's tokens. NULL stands for the default. */
KILN_API kiln_status kiln_generator_reply(kiln_generator* generator, int32_t conversation, const kiln_reply* reply);
/* Ends a reply, if one is under way. The tokens so far stay. */
KILN_API kiln_status kiln_generator_cancel(kiln_generator* generator, int32_t conversation);

/* ---- Running. In a round, each conversation that replies reads a chunk of its prompt, or gets at least one token.
 * `done` may be NULL, and says whether no reply is under way. A failure ends the replies that it concerns. */

/* Runs one round, and waits for it. It may leave the next one queued. */
KILN_API kiln_status kiln_generator_advance(kiln_generator* generator, int32_t* done);
/* As kiln_context_prepare, for every shape that the generator uses. */
KILN_API kiln_status kiln_generator_prepare(kiln_generator* generator, int32_t tune);
/* Takes in the round's tokens if it has finished, and queues about `milliseconds` of GPU time, at least one kernel, up
 * to the end of a round. It never waits, and needs kiln_generator_prepare first. */
KILN_API kiln_status kiln_generator_step(kiln_generator* generator, double milliseconds, int32_t* done);
/* Waits for what has been queued, and takes in its tokens. */
KILN_API kiln_status kiln_generator_synchronize(kiln_generator* generator, int32_t* done);

#ifdef __cplusplus
}
#endif

#endif

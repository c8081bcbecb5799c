// The requests of tokenizer.h. They do what tokenizer.py does.

const BROKEN = "\ufffd";  // stands for bytes that are no whole character, or not yet
const SPACED = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];
const MARK = Array.from({length: 32}, () => "abcdef"[Math.floor(Math.random() * 6)]).join("");

let tokenizer, template;

// A control token with the mark inside it is not found, and the mark goes before words are split.
function masked(text, controls) {
  const hide = (control) => control.slice(0, -1) + MARK + control.slice(-1);
  return controls.reduce((whole, control) => whole.replaceAll(control, () => hide(control)), text);
}

function idsOf(text, addsEnds) {
  const {tokens} = tokenizer.encode(text, {add_special_tokens: false});
  for (const {content} of text.includes(MARK) ? tokenizer.added_tokens : []) {
    const isTyped =
        text.includes(masked(content, [content])) && content !== tokenizer.model.unk_token;
    if (isTyped && tokens.filter((token) => token === content).length >= text.split(content).length)
      throw new Error(`a message holds ${content}, which this tokenizer cannot spell`);
  }
  return addsEnds || !tokenizer.post_processor ?
      tokenizer.encode(text, {add_special_tokens: !!addsEnds}).ids :
      tokens.map((token) => tokenizer.token_to_id(token) ?? tokenizer.model.unk_token_id);
}

function controlsWhere(isControl) {
  return tokenizer.added_tokens.filter((token) => token.special || isControl(token.content))
      .map((token) => token.content);
}

function decoded(ids) {
  const options = {skip_special_tokens: true, clean_up_tokenization_spaces: false};
  const known = ids.filter((id) => tokenizer.id_to_token(id) !== undefined);
  return known.length ? tokenizer.decode(known, options) : "";
}

const jobs = {
  open({json}) {
    const described = JSON.parse(json);
    tokenizer = new Tokenizer(described, {unk_token: described.model.unk_token});
    const split = tokenizer.pre_tokenizer ?? ((text) => [text]);
    tokenizer.pre_tokenizer = (text, options) => split(text.replaceAll(MARK, ""), options);
  },

  encode({text}) {
    return tokenizer.encode(text).ids;
  },

  // The ids, their mask and their types. The settings are the tokenizers library's.
  batch({text, settings}) {
    const [addsEnds, truncation, padding] = JSON.parse(settings);
    const plain = masked(text, controlsWhere(() => false));
    const own = idsOf(plain, false), whole = idsOf(plain, addsEnds);
    const room = (truncation?.max_length ?? Infinity) - (whole.length - own.length);
    const start = whole.findIndex((_, at) => own.every((id, n) => whole[at + n] === id));
    whole.splice(
        start + (truncation?.direction === "left" ? 0 : room), Math.max(own.length - room, 0));
    const unit = padding?.pad_to_multiple_of ?? 1;
    const lack =
        Math.max(Math.ceil((padding?.length ?? whole.length) / unit) * unit - whole.length, 0);
    const padded = (row, filler) => row.toSpliced(
        padding?.direction === "left" ? 0 : row.length, 0, ...Array(lack).fill(filler));
    return [
      padded(whole, padding?.pad_id), padded(whole.map(() => 1), 0),
      padded(whole.map(() => 0), padding?.pad_type_id)
    ];
  },

  // Only the template can make a control token. A message that spells one stays text.
  chat({messages, chat, placeholder}) {
    const specials = controlsWhere((token) => token === placeholder);
    // The model's own answers may hold the template's other tokens, such as <think>.
    const every = controlsWhere(
        (token) => token === placeholder || (/^[<[]/.test(token) && chat.template.includes(token)));
    const safe = messages.map(({role, content, pictures = []}) => {
      const text = masked(content, role === "assistant" ? specials : every);
      const parts = [...pictures.map(() => ({type: "image"})), {type: "text", text}];
      return {role: masked(role, every), content: chat.parts ? parts : text};
    });
    let text;
    try {
      template ??= new Template(chat.template);
      text = template.render({...chat.tokens, messages: safe, add_generation_prompt: true});
    } catch (error) {
      throw new Error(`the chat template refuses this: ${error?.message}`);
    }
    const pictures = messages.flatMap((message) => message.pictures ?? []);
    if (pictures.length && text.split(placeholder).length !== pictures.length + 1)
      throw new Error("the chat template does not mark a place for each picture");
    return idsOf(
        pictures.length ? text.replaceAll(placeholder, () => pictures.shift()) : text,
        chat.adds_ends);
  },

  // The text that a further id makes certain. With no id, the text is over.
  piece({id, cleans_up, state}) {
    let {before = [], pending = [], held = ""} = state ?? {};
    const isOver = id === null;
    if (!isOver) pending.push(id);
    // A token's text depends on the one before it, and a stray byte spoils those before it too.
    const known = decoded(before), whole = decoded([...before, ...pending]);
    const text = whole.startsWith(known) ? whole.slice(known.length) : decoded(pending);
    if (isOver || (text && !text.endsWith(BROKEN)))
      [before, pending, held] = [pending, [], held + text];
    const end = isOver || !cleans_up ? -1 : held.search(/ [ n'vr]*$/);
    let ready = end < 0 ? held : held.slice(0, end);
    held = held.slice(ready.length);
    for (const spaced of cleans_up ? SPACED : []) ready = ready.replaceAll(spaced, spaced.trim());
    return {text: ready, state: {before, pending, held}};
  },
};

(request) => jobs[request.job](request);

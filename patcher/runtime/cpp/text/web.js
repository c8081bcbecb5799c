// What the libraries expect of a browser.
"use strict";

const TAIL = "[\\x80-\\xbf]";
const START_OF_3 = `\\xe0[\\xa0-\\xbf]|\\xed[\\x80-\\x9f]|[\\xe1-\\xec\\xee\\xef]${TAIL}`;
const START_OF_4 = `\\xf0[\\x90-\\xbf]|\\xf4[\\x80-\\x8f]|[\\xf1-\\xf3]${TAIL}`;
const WHOLE = `(?:[\\xc2-\\xdf]|${START_OF_3}|(?:${START_OF_4})${TAIL})${TAIL}`;
const SEQUENCE =
    new RegExp(`(${WHOLE})|(?:${START_OF_4})${TAIL}?|${START_OF_3}|[\\x80-\\xff]`, "g");

class TextEncoder {
  encode(text) {
    const bytes = unescape(encodeURIComponent(text.toWellFormed()));
    return Uint8Array.from(bytes, (byte) => byte.charCodeAt(0));
  }
}

class TextDecoder {
  decode(bytes) {
    const text = Array.from(bytes, (byte) => String.fromCharCode(byte)).join("");
    return text.replace(
        SEQUENCE, (_, whole) => (whole ? decodeURIComponent(escape(whole)) : "\ufffd"));
  }
}

const MONTHS =
    "January February March April May June July August September October November December";

const Intl = {
  DateTimeFormat: function(_, {month}) {
    this.format = (date) => MONTHS.split(" ")[date.getMonth()].slice(0, month === "short" ? 3 : 9);
  },
};

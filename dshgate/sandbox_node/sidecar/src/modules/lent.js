// dsh packages that wrap a library too large to carry. Plugins that use one depend on its library themselves,
// so the wrapper alone is carried, as a plain module, and runs on the plugin's copy.

/** Each package, and the library that it needs. package.json's `overrides` keeps that out of the build. */
export const LENT = new Map([['@deepseek-ai/dsh-llm-pi-ai', '@earendil-works/pi-ai']])
